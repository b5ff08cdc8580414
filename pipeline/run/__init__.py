"""What a run folder holds, and the plan of which stages are up to date."""
