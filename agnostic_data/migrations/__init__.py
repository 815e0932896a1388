"""What only the stores and states of earlier releases need. The layer `api` hands it to the core."""
