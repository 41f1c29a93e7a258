//! Elements as they lie in memory, and their conversion from and to f32.

use crate::DType;
use crate::ptx::{F32, Opcode, Word};

/// Selectors of `prmt` that take a part of each of two words.
const LOW_BYTES: u32 = 0x40;
const LOW_HALVES: u32 = 0x5410;
const HIGH_HALVES: u32 = 0x7632;

/// Adjacent elements. Keeping 16-bit ones packed halves the registers that a chunk takes.
#[derive(Clone)]
pub(crate) struct Packed<'k> {
    pub dtype: DType,
    pub len: usize,
    pub words: Vec<Word<'k>>,
}

impl<'k> Packed<'k> {
    pub fn bytes(&self) -> u64 {
        (self.len * self.dtype.bytes()) as u64
    }

    /// From elements that each lie at the start of a word of their own.
    pub fn from_loose(dtype: DType, elements: &[Word<'k>]) -> Self {
        let mut words = elements.to_vec();
        for (bytes, selector) in [(1, LOW_BYTES), (2, LOW_HALVES)] {
            if dtype.bytes() <= bytes {
                words = pairwise(&words, selector);
            }
        }
        Self { dtype, len: elements.len(), words }
    }

    /// Element `position`, at the start of a word.
    pub fn loose(&self, position: usize) -> Word<'k> {
        let byte = position * self.dtype.bytes();
        match byte as u32 % 4 {
            0 => self.words[byte / 4],
            within => self.words[byte / 4].binary(Opcode::ShiftRightU32, 8 * within),
        }
    }

    pub fn floats(&self) -> Vec<F32<'k>> {
        let mut floats = Vec::with_capacity(self.len + 1);
        for &word in &self.words {
            match self.dtype {
                DType::F16 => floats.extend(word.split().map(|half| half.unary(Opcode::F32FromF16))),
                DType::BF16 => {
                    floats.extend(
                        [word.binary(Opcode::ShiftLeftB32, 16), word.binary(Opcode::AndB32, 0xffff_0000)]
                            .map(Word::as_f32),
                    );
                }
                DType::F8E4M3 | DType::F8E5M2 => {
                    let widen =
                        if self.dtype == DType::F8E4M3 { Opcode::F16x2FromE4m3x2 } else { Opcode::F16x2FromE5m2x2 };
                    let words = word.split().map(|pair| pair.unary(widen)).to_vec();
                    floats.extend(Self { dtype: DType::F16, len: 4, words }.floats());
                }
                DType::I8 | DType::U8 => {
                    floats.extend((0..4).map(|byte| from_byte(word, byte, self.dtype == DType::I8)))
                }
                DType::F32 => floats.push(word.as_f32()),
                DType::F64 => unreachable!("moments are not packed"),
            }
        }
        floats.truncate(self.len);
        floats
    }

    /// Rounds to nearest even. Quantized types saturate.
    pub fn round(dtype: DType, values: &[F32<'k>]) -> Self {
        let pairs = values.chunks(2).map(|pair| (pair[0], pair[pair.len() - 1]));
        let has_paired_convert = values[0].k.sm() >= 80;
        let words = match dtype {
            DType::F16 if has_paired_convert => {
                pairs.map(|(low, high)| high.binary(Opcode::F16x2FromF32, low)).collect()
            }
            DType::BF16 if has_paired_convert => {
                pairs.map(|(low, high)| high.binary(Opcode::Bf16x2FromF32, low)).collect()
            }
            DType::F16 => pairs
                .map(|(low, high)| Word::join(low.unary(Opcode::F16FromF32), high.unary(Opcode::F16FromF32)))
                .collect(),
            DType::BF16 => pairs.map(|(low, high)| bf16_on_top(low).permute(bf16_on_top(high), HIGH_HALVES)).collect(),
            DType::F8E4M3 | DType::F8E5M2 => {
                let convert = if dtype == DType::F8E4M3 { Opcode::E4m3x2FromF32 } else { Opcode::E5m2x2FromF32 };
                let halves: Vec<_> = pairs.map(|(low, high)| high.binary(convert, low)).collect();
                halves.chunks(2).map(|pair| Word::join(pair[0], pair[pair.len() - 1])).collect()
            }
            DType::I8 => return Self::from_loose(dtype, &values.iter().map(|&value| to_i8(value)).collect::<Vec<_>>()),
            DType::F32 => values.iter().map(|value| value.bits()).collect(),
            DType::U8 | DType::F64 => unreachable!("nothing is rounded to {dtype}"),
        };
        Self { dtype, len: values.len(), words }
    }

    pub fn variable(&self) -> Self {
        Self { words: self.words.iter().map(|word| word.variable()).collect(), ..*self }
    }

    pub fn assign(&self, value: &Self) {
        self.words.iter().zip(&value.words).for_each(|(word, &value)| word.assign(value));
    }
}

fn pairwise<'k>(words: &[Word<'k>], selector: u32) -> Vec<Word<'k>> {
    words.chunks(2).map(|pair| pair.get(1).map_or(pair[0], |&high| pair[0].permute(high, selector))).collect()
}

/// Rounds into the upper half of the word, for GPUs with no bf16 conversion.
fn bf16_on_top(value: F32) -> Word {
    let bits = value.bits();
    let odd: Word = bits.binary::<u32>(Opcode::ShiftRightU32, 16).binary(Opcode::AndB32, 1);
    let rounded: Word = bits.binary::<u32>(Opcode::AddU32, 0x7fff).binary(Opcode::AddU32, odd);
    value.is_nan().select(value.k.constant(0x7fff_0000), rounded)
}

/// The byte lands in the low bits of a large number, which is then taken away. A conversion would be four times as slow.
fn from_byte(word: Word, byte: u32, is_signed: bool) -> F32 {
    const LARGE: f32 = (3 << 22) as f32;
    const SIGN_OF: u32 = 8;
    let large = word.k.constant(LARGE.to_bits());
    let bits = match is_signed {
        true => word.permute(large, ((SIGN_OF | byte) * 0x1110) | byte).binary(Opcode::AddU32, large),
        false => word.permute(large, 0x7650 | byte),
    };
    bits.as_f32() - LARGE
}

/// The conversion takes NaN to 0, so it comes before the clamp.
fn to_i8(value: F32) -> Word {
    value.unary::<u32>(Opcode::S32FromF32).binary::<u32>(Opcode::MinS32, 127).binary(Opcode::MaxS32, -127i32 as u32)
}
