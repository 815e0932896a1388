"""What only the states of earlier releases need. It is imported when such a state is loaded."""
