"""Commands that work on files: batch runs, evaluation, fitting and fidelity checks. The server imports none of it."""
