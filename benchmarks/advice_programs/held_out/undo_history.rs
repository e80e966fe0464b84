// Finds the length of each open document from its history of edits, which is a LinkedList.
// expect remedy: Vec
include!("../driver.rs");

struct Edit {
    inserted: u64,
    deleted: u64,
}

#[cfg(not(after))]
type History = std::collections::LinkedList<Edit>;
#[cfg(after)]
type History = std::collections::VecDeque<Edit>;

fn prepare() -> Vec<History> {
    let mut random = Random::new();
    let mut documents: Vec<History> = (0..800).map(|_| History::new()).collect();
    for n in 0..1_800_000 {
        let edit = Edit { inserted: 3 + n % 17, deleted: n % 3 };
        documents[random.next() as usize % 800].push_back(edit);
    }
    documents
}

#[inline(never)]
fn pass(documents: &mut Vec<History>) -> u64 {
    let mut longest = 0;
    for history in documents.iter() {
        let mut length = 0;
        for edit in history { // expect: pointer_chasing
            length += edit.inserted - edit.deleted; // expect: pointer_chasing
        }
        longest = longest.max(length);
    }
    longest
}
