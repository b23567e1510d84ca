"""How workers exchange Python values, such as a decision, a batch or another rank's rows.

All ranks make a call of `group.py` together. One rank alone asks another through `requests.py`.
"""
