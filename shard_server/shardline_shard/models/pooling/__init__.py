"""Models that give one vector, or one row of scores, for a whole text."""
