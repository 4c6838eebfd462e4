"""Real workers and servers under seeded faults, and a check of what they did."""
