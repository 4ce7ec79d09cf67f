//! The numbers of `linux/netfilter/nf_tables.h`, and the encodings that several messages share.

use crate::netlink::{Message, Payload};

pub const SUBSYSTEM: u8 = 10;
pub const BATCH_BEGIN: u16 = 16;
pub const BATCH_END: u16 = 17;

pub const NEW_TABLE: u8 = 0;
pub const GET_TABLE: u8 = 1;
pub const DEL_TABLE: u8 = 2;
pub const NEW_CHAIN: u8 = 3;
pub const GET_CHAIN: u8 = 4;
pub const DEL_CHAIN: u8 = 5;
pub const NEW_RULE: u8 = 6;
pub const GET_RULE: u8 = 7;
pub const DEL_RULE: u8 = 8;
pub const NEW_SET: u8 = 9;
pub const GET_SET: u8 = 10;
pub const DEL_SET: u8 = 11;
pub const NEW_ELEMENTS: u8 = 12;
pub const GET_ELEMENTS: u8 = 13;
pub const DEL_ELEMENTS: u8 = 14;
pub const NEW_OBJECT: u8 = 18;
pub const DESTROY_TABLE: u8 = 26;
pub const DESTROY_ELEMENTS: u8 = 30;

pub const LIST_ITEM: u16 = 1;

pub const TABLE_FLAGS: u16 = 2;
pub const TABLE_HANDLE: u16 = 4;
pub const TABLE_IS_DORMANT: u32 = 0x1;
pub const TABLE_HAS_OWNER: u32 = 0x2;
pub const TABLE_PERSISTS: u32 = 0x4;

pub const CHAIN_NAME: u16 = 3;
pub const CHAIN_HOOK: u16 = 4;
pub const CHAIN_POLICY: u16 = 5;
pub const CHAIN_TYPE: u16 = 7;
pub const HOOK_NUMBER: u16 = 1;
pub const HOOK_PRIORITY: u16 = 2;

pub const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
pub const RULE_EXPRESSIONS: u16 = 4;
pub const RULE_USERDATA: u16 = 7;
pub const EXPRESSION_NAME: u16 = 1;
pub const EXPRESSION_DATA: u16 = 2;
pub const IMMEDIATE_REGISTER: u16 = 1;
pub const IMMEDIATE_DATA: u16 = 2;
pub const COMPARE_DATA: u16 = 3;
pub const COUNTER_PACKETS: u16 = 2;
pub const MATCH_NAME: u16 = 1;
pub const MATCH_INFO: u16 = 3;

pub const SET_NAME: u16 = 2;
pub const SET_FLAGS: u16 = 3;
pub const SET_KEY_TYPE: u16 = 4;
pub const SET_KEY_LENGTH: u16 = 5;
pub const SET_DATA_TYPE: u16 = 6;
pub const SET_DATA_LENGTH: u16 = 7;
pub const SET_DESCRIPTION: u16 = 9;
pub const SET_ID: u16 = 10;
pub const SET_TIMEOUT: u16 = 11;
pub const SET_USERDATA: u16 = 13;
pub const SET_IS_INTERVAL: u32 = 0x4;
pub const SET_IS_MAP: u32 = 0x8;
/// Its elements time out, and are added by rules.
pub const SET_IS_DYNAMIC: u32 = 0x30;
pub const SET_IS_DYNAMIC_MAP: u32 = SET_IS_DYNAMIC | SET_IS_MAP;
pub const SET_SIZE: u16 = 1;
pub const TYPE_VERDICT: u32 = 0xffff_ff00;

pub const ELEMENTS_SET: u16 = 2;
pub const ELEMENTS_LIST: u16 = 3;
pub const ELEMENT_KEY: u16 = 1;
pub const ELEMENT_DATA: u16 = 2;
pub const ELEMENT_FLAGS: u16 = 3;
pub const ELEMENT_USERDATA: u16 = 6;
pub const ELEMENT_ENDS_INTERVAL: u32 = 1;

pub const OBJECT_NAME: u16 = 2;
pub const OBJECT_TYPE: u16 = 3;
pub const OBJECT_DATA: u16 = 4;
pub const OBJECT_TIMEOUTS: u32 = 7;

pub const DATA_VALUE: u16 = 1;
pub const DATA_VERDICT: u16 = 2;
pub const VERDICT_CODE: u16 = 1;
pub const VERDICT_CHAIN: u16 = 2;

/// The longest comment that `nft` reads back from a saved ruleset.
const COMMENT_BYTES: usize = 128;

/// Appends an attribute that holds a constant.
pub fn put_value(message: &mut Message, kind: u16, value: &[u8]) {
    message.nest(kind, |data| {
        data.bytes(DATA_VALUE, value);
    });
}

/// User data is a list of type, length and value. In rules and elements, `nft` shows type 0 as the comment.
pub fn put_comment(message: &mut Message, kind: u16, comment: &str) {
    let comment = &comment[..comment.floor_char_boundary(COMMENT_BYTES)];
    message.bytes(kind, &[&[0, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat());
}

pub fn parse_comment(mut userdata: Payload<'_>) -> Option<String> {
    loop {
        let [kind, length] = userdata.array_at(0)?;
        if kind == 0 {
            return Some(Payload(userdata.0.get(2..2 + usize::from(length))?).text());
        }
        userdata = userdata.after(2 + usize::from(length));
    }
}

/// The message that begins a transaction, or ends it.
pub fn batch_marker(kind: u16) -> Message {
    Message::new(kind, 0, &[0, 0, 0, SUBSYSTEM])
}
