"""What every tier shares: our flags, the status and its reports, and the ranks' votes."""
