"""The tree and the signed note, against published vectors and the definition in RFC 6962."""

import json
import os
from base64 import b64decode
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_audit_proxy.errors import Tampered
from mcp_audit_proxy.ledger import merkle
from mcp_audit_proxy.ledger.checkpoint import SigningKey, VerifierKey
from mcp_audit_proxy.ledger.cipher import Cipher

HASHES = [merkle.leaf_hash(b"%d" % number) for number in range(600)]


def root(start, end):
    if end - start == 1:
        return HASHES[start]
    half = 1
    while half * 2 < end - start:
        half *= 2
    return merkle.node_hash(root(start, start + half), root(start + half, end))


def corruptions(proof):
    yield [*proof, HASHES[0]]
    for place in range(len(proof)):
        yield [*proof[:place], *proof[place + 1 :]]
        yield [*proof[:place], HASHES[-1], *proof[place + 1 :]]


def test_the_196_published_vectors():
    if not (path := os.environ.get("MERKLE_VECTORS")):
        pytest.skip("MERKLE_VECTORS does not name the vectors of transparency-dev/merkle")
    vectors = json.loads(Path(path).read_text())
    assert len(vectors["inclusion"]) + len(vectors["consistency"]) == 196
    for case in vectors["inclusion"]:
        proof = [b64decode(hashed) for hashed in case["proof"] or ()]
        holds = merkle.includes(
            b64decode(case["root"]), case["treeSize"], case["leafIdx"], b64decode(case["leafHash"]), proof
        )
        assert holds != case["wantErr"], case
    for case in vectors["consistency"]:
        proof = [b64decode(hashed) for hashed in case["proof"] or ()]
        holds = merkle.extends(b64decode(case["root2"]), case["size2"], b64decode(case["root1"]), case["size1"], proof)
        assert holds != case["wantErr"], case


def test_the_growing_tree_has_the_root_and_nodes_of_the_definition():
    tree = merkle.Tree()
    for size, hashed in enumerate(HASHES, 1):
        tree.append(hashed)
        assert tree.root() == root(0, size)
    assert tree.nodes == [(8, 0, root(0, 256)), (8, 1, root(256, 512)), (9, 0, root(0, 512))]


@pytest.mark.parametrize("size", range(1, 20))
def test_every_small_proof_holds_and_every_corruption_of_it_fails(size):
    for index in range(size):
        proof = [root(*span) for span in merkle.inclusion_spans(index, size)]
        assert merkle.includes(root(0, size), size, index, HASHES[index], proof)
        assert not any(merkle.includes(root(0, size), size, index, HASHES[index], bad) for bad in corruptions(proof))
        old = index + 1
        proof = [root(*span) for span in merkle.consistency_spans(old, size)]
        assert merkle.extends(root(0, size), size, root(0, old), old, proof)
        assert not merkle.extends(root(0, size), size, HASHES[-1], old, proof)
        assert not any(merkle.extends(root(0, size), size, root(0, old), old, bad) for bad in corruptions(proof))


def test_no_byte_of_a_checkpoint_can_change():
    key = SigningKey.parse(SigningKey.generate().secret_text())
    verifier, checkpoint = VerifierKey.parse(str(key.verifier)), key.sign(5, HASHES[0])
    assert verifier.open(checkpoint.note) == checkpoint
    for place, byte in enumerate(checkpoint.note):
        with pytest.raises(Tampered):
            verifier.open(checkpoint.note[:place] + bytes([byte ^ 1]) + checkpoint.note[place + 1 :])


def test_other_signatures_on_a_checkpoint_are_ignored_and_never_enough():
    key, other = SigningKey.generate(), SigningKey.generate()
    cosignature = other.sign(5, HASHES[0]).note.rpartition(b"\n\n")[2]
    assert key.verifier.open(key.sign(5, HASHES[0]).note + cosignature).size == 5
    with pytest.raises(Tampered):
        key.verifier.open(SigningKey(key.verifier.origin, bytes(32)).sign(5, HASHES[0]).note)


@given(st.binary(max_size=50), st.data())
def test_a_ciphertext_opens_only_whole_under_its_key_and_purpose(plain, data):
    cipher = Cipher(bytes(32))
    sealed = cipher.seal(plain, b"purpose")
    assert cipher.unseal(sealed, b"purpose") == plain
    assert sealed != cipher.seal(plain, b"purpose")
    place = data.draw(st.integers(0, len(sealed) - 1))
    flipped = sealed[:place] + bytes([sealed[place] ^ 1]) + sealed[place + 1 :]
    for opener, text, purpose in [
        (cipher, flipped, b"purpose"),
        (cipher, sealed[:place], b"purpose"),
        (cipher, sealed, b"other"),
        (Cipher(b"1" * 32), sealed, b"purpose"),
    ]:
        with pytest.raises(Tampered):
            opener.unseal(text, purpose)
