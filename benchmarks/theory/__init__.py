"""The speed and the accuracy of analysis, bounds and forecasts."""
