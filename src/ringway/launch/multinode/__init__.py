"""Runs one job on several nodes.

    launcher --- coordinator --- agent --- the ranks of node 0
                           '---- agent --- the ranks of node 1

The *coordinator* takes the launcher's commands and reports to it as a single agent would, so the
launcher's handling of output, signals and the outcome knows nothing of nodes. The coordinator gets
the nodes from a cluster backend, and relays what each agent must know of the others. The agents
then decide as they would on one machine.
"""
