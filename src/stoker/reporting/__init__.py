"""Named values on their way from a step or handler to whoever averages them."""
