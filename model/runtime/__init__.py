"""Running a model: loading it, planning its memory, and executing and sampling each step."""
