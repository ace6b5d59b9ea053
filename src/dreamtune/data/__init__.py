"""From files to batches: find, decode, bucket, cache, order. Knows no model."""
