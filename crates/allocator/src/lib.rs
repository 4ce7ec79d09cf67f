//! Cutting ranges into blocks, and remembering who holds what. Pure.
//!
//! ```
//! use podwire_allocator::{Blocks, Ledger};
//!
//! let mut ledger = Ledger::default();
//! ledger.claim("10.0.0.0/24".parse()?, "services");
//! let mut blocks = Blocks::new("10.0.0.0/16".parse()?, 24).ok_or("no such blocks")?;
//! let block = blocks.next_free(&ledger).ok_or("full")?;
//! blocks.take(block, &mut ledger, "node1");
//! assert_eq!(block.to_string(), "10.0.1.0/24");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod blocks;
mod ledger;
#[cfg(test)]
mod tests;

pub use blocks::Blocks;
pub use ledger::Ledger;
