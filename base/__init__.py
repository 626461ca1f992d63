"""What every part needs: errors, the log, fork repair and digests."""
