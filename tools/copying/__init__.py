"""`folio-rl copy`: putting a script in the user's own project."""
