"""A trained run, used with the user's own ids."""
