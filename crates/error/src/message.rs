//! The text of an error or a note, with the options in its remedy kept apart from the words around them.

use crate::{Neutral, Opt, Spelling, Tool};
use std::fmt;

/// What is the case, and perhaps what to do about it. It names an option as Rust does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    text: String,
    remedy: Option<Remedy>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Remedy {
    template: &'static str,
    mentions: Vec<Mention>,
}

/// Something in a remedy that front ends have different names for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mention {
    /// An option, perhaps with the value to give it.
    Option(Opt, Option<String>),
    /// A tool to run on the model first.
    Tool(Tool),
    /// Options of which any one will do.
    AnyOf(Vec<Mention>),
}

impl Mention {
    fn spell(&self, spelling: &dyn Spelling) -> String {
        match self {
            Self::Option(option, value) => spelling.option(*option, value.as_deref()),
            Self::Tool(tool) => spelling.tool(tool),
            Self::AnyOf(choices) => {
                let is_offered =
                    |choice: &&Self| !matches!(choice, Self::Option(option, _) if !spelling.offers(*option));
                let spelled: Vec<_> =
                    choices.iter().filter(is_offered).map(|choice| choice.spell(spelling)).collect();
                spelled.join(", or ")
            }
        }
    }
}

impl From<Opt> for Mention {
    fn from(option: Opt) -> Self {
        Self::Option(option, None)
    }
}

impl From<Tool> for Mention {
    fn from(tool: Tool) -> Self {
        Self::Tool(tool)
    }
}

impl Opt {
    /// This option with a value, written as the command takes it.
    pub fn set_to(self, value: impl fmt::Display) -> Mention {
        Mention::Option(self, Some(value.to_string()))
    }
}

impl Message {
    /// A message without a remedy.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), remedy: None }
    }

    /// Adds what to do about it, after a semicolon. Each `{}` of `template` takes the next of `mentions`.
    #[doc(hidden)]
    pub fn remedy(self, template: &'static str, mentions: impl IntoIterator<Item: Into<Mention>>) -> Self {
        let mentions: Vec<_> = mentions.into_iter().map(Into::into).collect();
        debug_assert_eq!(template.matches("{}").count(), mentions.len(), "{template}");
        Self { remedy: Some(Remedy { template, mentions }), ..self }
    }

    /// The message in a front end's own words.
    #[doc(hidden)]
    pub fn spell(&self, spelling: &dyn Spelling) -> String {
        let Some(Remedy { template, mentions }) = &self.remedy else { return self.text.clone() };
        let mut spelled = mentions.iter().map(|mention| mention.spell(spelling));
        let remedy = template.split("{}").map(|words| words.to_owned() + &spelled.next().unwrap_or_default());
        format!("{}; {}", self.text, remedy.collect::<String>())
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl fmt::Display for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.spell(&Neutral))
    }
}
