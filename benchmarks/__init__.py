"""The regression gate (`tox -e bench`), and the scripts behind the figures in docs/.

The gate holds counts to baseline.json (test_counts.py, test_waits.py), and times to an earlier commit that is measured
in the same sitting (test_times.py). Each script runs as `python -m benchmarks.NAME`, and explains itself with --help.
"""
