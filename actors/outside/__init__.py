"""Chains that leave the federation and come back.

An `OutsideWait` gives its party a token. A call that brings the token back is a `CallBack`. It may
be made in any domain, so it asks the token's domain for the chain before it is sent:

    call-back's domain                          waiting domain
        JoinChain(tokens)                 ->
                                     <-         Joined(the chain), or NotJoined
        the call is sent, on that chain
                                     <-         Dismiss, if the wait ends first
        Leave, if the call ends first  ->

In the wait graph, the turn waits for the party, which is presumed to wait for each call-back.
"""
