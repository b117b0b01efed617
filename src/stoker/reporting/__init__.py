"""Takes named values from a step or a handler to the listeners that average them."""
