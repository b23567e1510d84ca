"""The state from which `fit` and custom loops go on after a restart, and putting it back.

`resume` and `own_loops` decide what is kept, `pace` when, and `state_file` writes it beside the
training. `fit_identity` tells whether a state is of this program and this data, and `comparison`
what follows if it is not. The modules named `*_state` each read and restore one kind of state.
"""
