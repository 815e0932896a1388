"""Documents as token ids: the store, how it is built, and the other places that tokens can live."""
