"""One loader for each model library, and one for user-defined factory functions."""
