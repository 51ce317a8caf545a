"""The back end: fuses steps, plans their memory, and emits the function that runs them."""
