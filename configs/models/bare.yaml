# FFN(x): one block between two linear maps, with no norm and no skip. The input is a single token.
model: {stem: patches, patch_count: 1, depth: 1, norm: none, skip: false}
