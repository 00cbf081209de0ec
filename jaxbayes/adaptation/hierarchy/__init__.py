"""Find a hierarchy in a log-density, and fit coordinates in which it has no funnel.

`search` finds which coordinates scale which by asking `probes` for gradients, `plan` puts them in
stages, `fitting` gives the stages their values, and `coordinates` is the resulting map.
"""
