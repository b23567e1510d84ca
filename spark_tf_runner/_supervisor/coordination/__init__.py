"""How the supervisors agree on when an attempt starts and ends."""
