collect_ignore = ["scripts"]  # Importing one trains it.
