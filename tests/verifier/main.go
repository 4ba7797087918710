// Checks an export with Go's own note and tlog packages: verifier KEY < EXPORT.
// A line {"old": NOTE, "consistency": [...]} may follow the checkpoint.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
)

type line struct {
	Index                 int64
	Leaf, Checkpoint, Old string
	Consistency           []tlog.Hash
	Proofs                []struct {
		Index  int64
		Hashes []tlog.Hash
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func open(text string) (int64, tlog.Hash) {
	key := must(note.NewVerifier(os.Args[1]))
	body := strings.Split(must(note.Open([]byte(text), note.VerifierList(key))).Text, "\n")
	return must(strconv.ParseInt(body[1], 10, 64)), must(tlog.ParseHash(body[2]))
}

func main() {
	leaves := map[int64]tlog.Hash{}
	var size int64
	var root tlog.Hash
	for input := json.NewDecoder(os.Stdin); input.More(); {
		var l line
		must(0, input.Decode(&l))
		switch {
		case l.Leaf != "":
			leaves[l.Index] = tlog.RecordHash([]byte(l.Leaf))
		case l.Old != "":
			oldSize, oldRoot := open(l.Old)
			must(0, tlog.CheckTree(l.Consistency, size, root, oldSize, oldRoot))
			fmt.Println("consistent")
		case l.Checkpoint != "":
			size, root = open(l.Checkpoint)
			for _, proof := range l.Proofs {
				must(0, tlog.CheckRecord(proof.Hashes, size, root, proof.Index, leaves[proof.Index]))
				fmt.Println("included")
			}
			if l.Proofs == nil {
				checkWhole(leaves, size, root)
			}
		}
	}
}

func checkWhole(leaves map[int64]tlog.Hash, size int64, root tlog.Hash) {
	var stored []tlog.Hash
	reader := tlog.HashReaderFunc(func(indexes []int64) (found []tlog.Hash, _ error) {
		for _, index := range indexes {
			found = append(found, stored[index])
		}
		return
	})
	for index := int64(0); index < size; index++ {
		stored = append(stored, must(tlog.StoredHashesForRecordHash(index, leaves[index], reader))...)
	}
	if must(tlog.TreeHash(size, reader)) != root {
		log.Fatal("the root differs")
	}
	fmt.Println("whole")
}
