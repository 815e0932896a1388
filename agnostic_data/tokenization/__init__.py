"""Records to ids: tokenizers, schemas and chat templates."""
