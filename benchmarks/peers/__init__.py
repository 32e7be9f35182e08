"""What compare.py is made of. Each `run_*.py` is a script that does the job in workload.py on one product."""
