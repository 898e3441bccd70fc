"""One job on several nodes.

    owner --- foreman --- a carrier's stream --- keeper --- its share of the ranks
                    '---- a carrier's stream --- keeper --- ...

To the owner, the *foreman* is the job's keeper: it takes the same orders and gives the same report,
so that output, signals and the judgement of the outcome know nothing of nodes. It asks a carrier
for the nodes, and passes on what each keeper must know of the others. The keepers decide as they
would on one machine.
"""
