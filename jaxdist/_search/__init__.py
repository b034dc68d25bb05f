"""`auto_plan`: the search for the cheapest plan that fits."""
