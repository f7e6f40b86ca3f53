"""What is measured: each module lists the cases of a suite."""
