//! Continues a prompt with SmolLM2, whose norms are mvn's formulas, and checks each token against candle-transformers'.

mod model;

use std::path::PathBuf;

use anyhow::{Context, Error, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use clap::Parser;
use tokenizers::Tokenizer;

use crate::model::Model;

/// Runs SmolLM2 through mvn's formulas, and fails if candle-transformers would choose another token.
#[derive(Parser)]
struct Arguments {
    /// The model's folder, with config.json, tokenizer.json and model.safetensors.
    ///
    /// `hf download HuggingFaceTB/SmolLM2-135M --local-dir FOLDER` fetches it from the Hugging Face hub.
    folder: PathBuf,
    /// The text to continue.
    #[arg(long, default_value = "The three primary colors are")]
    prompt: String,
    /// How many tokens to add.
    #[arg(long, default_value_t = 32)]
    tokens: usize,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let file = |name| {
        let path = arguments.folder.join(name);
        std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    };
    let config = serde_json::from_slice::<LlamaConfig>(&file("config.json")?)?.into_config(false);
    ensure!(config.rope_scaling.is_none(), "the model scales its rotary positions, which this example does not");
    let tokenizer = Tokenizer::from_bytes(file("tokenizer.json")?).map_err(Error::msg)?;
    let mut tokens = tokenizer.encode(arguments.prompt, true).map_err(Error::msg)?.get_ids().to_vec();
    let limit = config.max_position_embeddings;
    ensure!(!tokens.is_empty(), "the prompt is empty");
    ensure!(tokens.len().saturating_add(arguments.tokens) <= limit, "the model takes at most {limit} tokens in all");

    // In f32, so that rounding seldom decides between two tokens. The two models share the converted weights.
    let device = Device::cuda_if_available(0)?;
    let weights = candle_core::safetensors::load_buffer(&file("model.safetensors")?, &device)?;
    let weights = weights.into_iter().map(|(name, weight)| Ok((name, weight.to_dtype(DType::F32)?)));
    let vb = VarBuilder::from_tensors(weights.collect::<Result<_>>()?, DType::F32, &device);
    let mut model = Model::load(&config, &vb)?;
    let (reference, mut cache) = (Llama::load(vb, &config)?, Cache::new(true, DType::F32, &config, &device)?);

    let (mut seen, mut difference) = (0, 0f32);
    for number in 0..arguments.tokens {
        let input = Tensor::new(&tokens[seen..], &device)?.unsqueeze(0)?;
        let (ours, theirs) = (model.forward(&input, seen)?, reference.forward(&input, seen, &mut cache)?);
        let (token, expected) = (likeliest(&ours)?, likeliest(&theirs)?);
        ensure!(token == expected, "new token {number} is {token}, but candle-transformers chooses {expected}");
        difference = difference.max((ours - theirs)?.abs()?.max_all()?.to_scalar()?);
        seen = tokens.len();
        tokens.push(token);
    }
    println!("{}\n", tokenizer.decode(&tokens, false).map_err(Error::msg)?);
    println!(
        "All {} new tokens are candle-transformers'. Logits differ by at most {difference:.1e}.",
        arguments.tokens
    );
    Ok(())
}

fn likeliest(logits: &Tensor) -> Result<u32> {
    Ok(logits.flatten_all()?.argmax(0)?.to_scalar()?)
}
