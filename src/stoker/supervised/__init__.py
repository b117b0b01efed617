"""Ready-made trainers and evaluators, prediction, and the search for a learning rate."""
