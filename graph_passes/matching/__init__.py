"""What all rewrites share: reading a Dynamo graph, proving a replacement safe, and carrying it out."""
