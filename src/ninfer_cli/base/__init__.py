"""What every layer shares: errors, progress reports and safe file handling."""
