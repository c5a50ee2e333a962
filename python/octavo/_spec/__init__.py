"""Typed specs of what the core is asked to do, for every front end. Nothing here imports a framework.

A spec is a named tuple: frozen, hashable and cheap to make on every call. Its fields are the core's options, with the
core's defaults, and `text` alone turns them into the C API's option text. Tuples of different classes compare equal if
their values do, so where specs of several classes can stand in one place, a last field says which it is.
"""
