"""The book's build, its chapters' parameters and its recorded tables."""
