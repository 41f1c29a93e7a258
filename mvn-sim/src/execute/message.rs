//! The relaxed accesses by which the blocks of a cooperative launch pass messages.

use mvn_codegen::ptx::{Address, BLANK, Reg, Space};

use super::step::{Flow, Step};
use crate::fault::Checked;
use crate::race::Action;
use crate::warp::each_lane;

const MESSAGE_BYTES: u32 = 16;

impl Step<'_, '_> {
    pub fn post(&mut self, src: &[Reg; 4], address: Address) -> Checked {
        for lane in each_lane(self.lanes) {
            let words = self.pack(src, 4, lane);
            self.reach(Space::Global, address, lane, Action::Post, MESSAGE_BYTES)?.copy_from_slice(&words);
        }
        Ok(())
    }

    /// A warp's first look does not wait for the messages, which exposes a missing loop. Later ones do.
    pub fn poll(&mut self, dst: &[Reg; 4], address: Address) -> Checked<Flow> {
        let mut is_blank = false;
        for lane in each_lane(self.lanes) {
            let bytes = self.reach(Space::Global, address, lane, Action::Poll, MESSAGE_BYTES)?;
            let words: [u32; 4] = std::array::from_fn(|word| u32::from_le_bytes(bytes.as_chunks().0[word]));
            is_blank |= words.contains(&BLANK);
            dst.iter().zip(words).for_each(|(&reg, word)| self.warp.registers.set_lane(reg, lane, word.into()));
        }
        if !is_blank {
            self.warp.polling.remove(&self.warp.position);
        } else if !self.warp.polling.insert(self.warp.position) {
            return Ok(Flow::Wait);
        }
        Ok(Flow::Continue)
    }
}
