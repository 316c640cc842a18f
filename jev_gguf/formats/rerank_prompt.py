"""The prompt text for reranking with a decision model: the query is the state, and each document is a yes/no question.

A causal reranker has its own prompt template; see `jev_gguf.formats.reranker`.
"""

from dataclasses import replace

from jev_gguf.schema.request import Ranking, Request, make_noul_question


def apply_rerank_prompt(request: Request) -> Request:
    """Rewrite a rerank request as relevance questions, and keep the client's original texts in `Request.ranking`.

    `request.state` is `[instruction, query]`, and each question's `instructions` is one document. The document becomes
    the description of the yes option, because a very small model ranks at chance level if it is in the question text.
    """
    instruction, query = request.state
    state = f"Query: {query}"
    question_text = "Is the document relevant to the query?"
    no_description = "the query is about something else"
    if instruction.strip():
        state = f"Instruction: {instruction}\n{state}"
        question_text = "Going by the instruction, is the document relevant to the query?"
        no_description = "the instruction and the query ask for something else"
    documents = {question.id: question.instructions for question in request.questions}
    questions = tuple(
        make_noul_question(document_id, question_text, f'the relevant document is "{document}"', no_description)
        for document_id, document in documents.items()
    )
    return replace(request, state=state, questions=questions, ranking=Ranking(query, instruction, documents))
