"""One process for each loaded model, which runs its engine. Jobs go in, and one message a step comes out."""
