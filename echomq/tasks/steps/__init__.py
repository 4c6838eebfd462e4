"""Steps, sleeps, signals and children: work that a later attempt does not repeat.

Each is a record of the job, saved under the lease's token. To wait, a handler is unwound; when
the job runs again, the handler starts from the top and finds what it had done in the records.
`branches` says when an async handler is unwound. A blocking one is unwound by the wait itself.
"""
