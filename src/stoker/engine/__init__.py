"""The loop, and the handlers and extensions that hang on it. It knows no particular extension."""
