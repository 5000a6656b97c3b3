"""All that differs by device or Keras backend: precision, replicas, compiling and CPU workarounds.

The library imports these modules whole, not their names, since one of them can be half loaded
at that moment. `kdet.registration` says why.
"""
