//! The parser of the cache, for a fuzzer.

use crate::Attachment;

/// Reads the bytes as a file of the cache. What it holds must survive being written again.
pub fn cache(bytes: &[u8]) {
    let Some(Attachment { network: Some(network), container, .. }) = Attachment::parse(bytes) else { return };
    let again = Attachment::parse(Attachment::encode(&network, &container).as_bytes()).expect("we read what we write");
    assert_eq!((again.container.id, again.container.args), (container.id, container.args));
}
