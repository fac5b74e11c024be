"""The programs behind every published figure. Each puts the project's root on sys.path, and imports from there."""
