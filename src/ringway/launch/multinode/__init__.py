"""One job on several nodes.

    owner --- coordinator --- a backend's stream --- agent --- its share of the ranks
                    '---- a backend's stream --- agent --- ...

To the owner, the *coordinator* is the job's agent: it takes the same orders and gives the same report,
so that output, signals and the judgement of the outcome know nothing of nodes. It asks a backend
for the nodes, and passes on what each agent must know of the others. The agents decide as they
would on one machine.
"""
