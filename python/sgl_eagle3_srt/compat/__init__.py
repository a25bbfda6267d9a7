"""How the tiers attach to whichever SGLang is installed."""
