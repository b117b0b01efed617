"""The engine and its parts. It knows no particular extension."""
