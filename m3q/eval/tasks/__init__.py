"""The tasks that ask questions and grade the answers."""
